//! Files that are made by `podpick render` and checked in must not go stale. `make generate` rewrites them.

use podpick_harness::repository;

use crate::podpick;

const GENERATED: &[(&str, &[&str])] = &[("envoy.yaml", &["render", "envoy"])];

#[test]
fn checked_in_files_are_what_the_binary_renders() {
    for (name, command) in GENERATED {
        let (path, rendered) = (repository().join(name), podpick().output(*command).ok());
        if std::env::var_os("PODPICK_REGENERATE").is_some() {
            std::fs::write(&path, &rendered).unwrap();
        }
        assert!(
            std::fs::read_to_string(&path).is_ok_and(|text| text == rendered),
            "{name} is stale: run `make generate`"
        );
    }
}
