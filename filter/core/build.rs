//! Generates the types of `shared.proto` and `request.proto`.

use protox::prost_reflect::prost_types::field_descriptor_proto::Label;

const PROTO: &str = "../wire/proto";
/// prost would make each of these an `Option`. Marked as required, one that is absent reads as its default.
const ALWAYS_THERE: [(&str, &str); 7] = [
    ("Pick", "prompt"),
    ("Pick", "client"),
    ("Pick", "sender"),
    ("Live", "pick"),
    ("Choice", "forecast"),
    ("Mark", "cause"),
    ("Mark", "sender"),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO}");
    let mut files = protox::compile(["podpick/v1/shared.proto"], [PROTO])?;
    for message in files.file.iter_mut().flat_map(|file| &mut file.message_type) {
        let name = message.name().to_owned();
        for field in message.field.iter_mut().filter(|field| ALWAYS_THERE.contains(&(&name, field.name()))) {
            field.set_label(Label::Required);
        }
    }
    Ok(prost_build::Config::new()
        .btree_map(["."])
        // It is rare, and would double the size of each `Progress`.
        .boxed(".podpick.shared.Progress.refusal")
        .extern_path(".podpick.v1", "::podpick_wire::proto")
        .compile_fds(files)?)
}
