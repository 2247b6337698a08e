//! TLS settings: Envoy's towards pods, and those of whatever listens.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::transport::{TLS_HOST_KEY, Transport};
use anyhow::{Context, ensure};
use podpick_common::watched::Sources;
use rustls::InconsistentKeys;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

/// Envoy keeps a copy of the trusted certificates for each name, so a pool with more sends none.
const MOST_NAMES: usize = 64;
const TYPES: &str = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3";
/// Where Debian, and so Envoy's own images, keep the trusted certificates. `SSL_CERT_FILE` replaces it.
const SYSTEM_CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";

const SECRET_NAME: &str = "podpick.certificate";

#[derive(clap::Args, Clone, Default)]
#[group(skip)]
pub struct ListenerTls {
    /// Take requests over TLS, with this certificate chain as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl ListenerTls {
    /// The paths of the certificate and of its key.
    pub fn files(&self) -> Option<(&Path, &Path)> {
        self.tls_cert.as_deref().zip(self.tls_key.as_deref())
    }

    /// For the picker. Without files, it has a self-signed certificate, which is what gateways expect of one.
    pub fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        let (chain, key) = match (&self.tls_cert, &self.tls_key) {
            (Some(cert), Some(key)) => (
                CertificateDer::pem_file_iter(cert)
                    .and_then(Iterator::collect)
                    .with_context(|| format!("--tls-cert {}", cert.display()))?,
                PrivateKeyDer::from_pem_file(key).with_context(|| format!("--tls-key {}", key.display()))?,
            ),
            _ => {
                // Envoy offers no larger curve unless it is told to.
                let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
                let certificate = rcgen::CertificateParams::new(["podpick".to_owned()])?.self_signed(&key)?;
                (vec![certificate.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into()))
            }
        };
        #[expect(deprecated, reason = "it takes ring, which kube has brought in already")]
        let mut config =
            rustls::ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Arc::new(config).into())
    }

    pub fn transport_socket(&self) -> Option<Value> {
        let certificate = json!({"certificate_chain": file(self.tls_cert.as_ref()?), "private_key": file(self.tls_key.as_ref()?)});
        Some(towards_clients(json!({"tls_certificates": [certificate]})))
    }
}

/// A certificate chain and its private key, as PEM.
#[derive(Clone, PartialEq)]
pub struct Certificate {
    chain: String,
    key: String,
}

impl Certificate {
    /// A renewal writes the two files one after the other, so they may not belong together yet.
    pub fn read(chain_file: &Path, key_file: &Path, sources: &mut Sources) -> anyhow::Result<Self> {
        // Both are followed from now on, even if the first cannot be read.
        let (chain, key) = (sources.read(chain_file), sources.read(key_file));
        let (chain, key) = (chain?, key?);
        let certificates = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>();
        let certificates = certificates.ok().filter(|all| !all.is_empty());
        let certificates =
            certificates.with_context(|| format!("{} is no certificate in PEM", chain_file.display()))?;
        // The parser's own error may quote the key.
        let private = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok();
        let private = private
            .with_context(|| format!("{} is no unencrypted private key in PEM", key_file.display()))?;
        // Envoy knows more kinds of key than we do, and is left to judge those.
        #[expect(deprecated, reason = "it only compares two keys")]
        let pair = CertifiedKey::from_der(certificates, private, &rustls::crypto::ring::default_provider());
        ensure!(
            pair.err() != Some(InconsistentKeys::KeyMismatch.into()),
            "the key in {} is not that of the certificate in {}",
            key_file.display(),
            chain_file.display()
        );
        Ok(Self { chain, key })
    }

    pub fn as_secret(&self) -> Value {
        json!({"name": SECRET_NAME, "tls_certificate": {
            "certificate_chain": {"inline_string": self.chain},
            "private_key": {"inline_string": self.key},
        }})
    }
}

pub fn with_discovered_certificate(source: &Value) -> Value {
    towards_clients(
        json!({"tls_certificate_sds_secret_configs": [{"name": SECRET_NAME, "sds_config": source}]}),
    )
}

fn towards_clients(mut context: Value) -> Value {
    context["alpn_protocols"] = json!(["h2", "http/1.1"]);
    socket(json!({"@type": format!("{TYPES}.DownstreamTlsContext"), "common_tls_context": context}))
}

pub fn towards_pods(transport: &Transport) -> Option<Value> {
    let tls = transport.tls.as_ref()?;
    let mut context = json!({
        "alpn_protocols": [if transport.h2c { "h2" } else { "http/1.1" }],
        "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
    });
    if !tls.insecure_skip_verify {
        let system = || std::env::var_os("SSL_CERT_FILE").map_or(SYSTEM_CERTIFICATES.into(), PathBuf::from);
        let matcher = |name: &String| json!({"san_type": if is_ip(name) { "IP_ADDRESS" } else { "DNS" }, "matcher": {"exact": name}});
        context["validation_context"] = json!({
            "trusted_ca": file(&tls.ca_file.clone().unwrap_or_else(system)),
            "match_typed_subject_alt_names": transport.names.iter().map(matcher).collect::<Value>(),
        });
    }
    let mut config = json!({"@type": format!("{TYPES}.UpstreamTlsContext"), "common_tls_context": context});
    if let [name] = Vec::from_iter(&transport.names)[..]
        && !is_ip(name)
    {
        config["sni"] = json!(name);
    }
    Some(socket(config))
}

/// Where a pool's endpoints have different names, each needs its own in the handshake.
pub fn towards_each_name(transport: &Transport) -> Vec<Value> {
    let Some(socket) = towards_pods(transport).filter(|_| (2..=MOST_NAMES).contains(&transport.names.len()))
    else {
        return Vec::new();
    };
    let for_name = |name: &String| {
        let mut socket = socket.clone();
        socket["typed_config"]["sni"] = json!(name);
        json!({"name": name, "match": {TLS_HOST_KEY: name}, "transport_socket": socket})
    };
    transport.names.iter().filter(|name| !is_ip(name)).map(for_name).collect()
}

fn is_ip(name: &str) -> bool {
    name.parse::<IpAddr>().is_ok()
}

fn file(path: &Path) -> Value {
    json!({"filename": path.to_string_lossy()})
}

fn socket(typed_config: Value) -> Value {
    json!({"name": "envoy.transport_sockets.tls", "typed_config": typed_config})
}
