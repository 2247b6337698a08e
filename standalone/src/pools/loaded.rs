//! A pools file together with the keys and the certificate that it names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use podpick_common::reach::ServerKey;
use podpick_common::watched::Sources;
use podpick_render::envoy::tls::Certificate;

use super::file::{self, PoolsFile};

#[derive(Clone, Default)]
pub struct Loaded {
    pub file: PoolsFile,
    /// By their paths, as those are written.
    pub server_keys: BTreeMap<PathBuf, ServerKey>,
    pub certificate: Option<Certificate>,
}

impl Loaded {
    /// `text` is that of the file at `path`. The paths in it start from that file's folder.
    pub fn new(path: &Path, text: &str, sources: &mut Sources) -> anyhow::Result<Self> {
        let (file, folder) = (file::parse(text)?, path.parent().unwrap_or(Path::new("")));
        let mut server_keys = BTreeMap::new();
        for pool in &file.pools {
            for written in pool.api_key_file.iter().chain(pool.key_files()) {
                let key = read_key(folder, written, sources);
                server_keys.insert(
                    written.clone(),
                    key.with_context(|| format!("apiKeyFile of the pool {:?}", pool.name))?,
                );
            }
        }
        let mut certificate = None;
        if let Some(tls) = &file.tls {
            let read = Certificate::read(&folder.join(&tls.cert_file), &folder.join(&tls.key_file), sources);
            certificate = Some(read.context("tls")?);
        }
        Ok(Self { file, server_keys, certificate })
    }
}

fn read_key(folder: &Path, written: &Path, sources: &mut Sources) -> anyhow::Result<ServerKey> {
    let file = folder.join(written);
    let text = sources.read(&file);
    // A bare word may be the key itself, which no error may show.
    let is_bare_word = written.extension().is_none() && written.components().count() == 1;
    ensure!(
        !is_bare_word || file.exists(),
        "no such file. Give the path of a file that has the key, not the key"
    );
    let text = text?.trim().to_owned();
    ensure!(
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()),
        "{} must have the key and nothing else, in printable ASCII without spaces",
        file.display()
    );
    Ok(ServerKey { file, text })
}
