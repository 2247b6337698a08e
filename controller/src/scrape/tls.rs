//! TLS to a metrics page.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, ensure};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore, SignatureScheme, WantsVerifier,
};

use podpick_common::reach::Metrics;

pub type Connector = HttpsConnector<HttpConnector>;

/// For `http://` only.
pub static PLAIN: LazyLock<Connector> = LazyLock::new(|| {
    with(builder().with_root_certificates(RootCertStore::empty()).with_no_client_auth(), None)
});
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| roots(rustls_native_certs::load_native_certs().certs));

fn roots(certificates: Vec<CertificateDer<'static>>) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    Arc::new(store)
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| path.display().to_string())?;
    ensure!(!certificates.is_empty(), "{} has no PEM certificate", path.display());
    Ok(certificates)
}

fn builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    #[expect(deprecated, reason = "it takes ring, which kube has brought in already")]
    ClientConfig::builder()
}

/// Takes a certificate for any name. With `roots`, it must be signed by one of those.
fn for_any_name(roots: Option<Arc<RootCertStore>>) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let algorithms = builder().crypto_provider().signature_verification_algorithms;
    builder().dangerous().with_custom_certificate_verifier(Arc::new(AnyName { roots, algorithms }))
}

/// Uses the files that Istio's agent writes under `OUTPUT_CERTS`. They name a service account, and not an address.
pub fn mesh_connector(folder: &Path) -> anyhow::Result<Connector> {
    let key_file = folder.join("key.pem");
    let key = PrivateKeyDer::from_pem_file(&key_file).with_context(|| key_file.display().to_string())?;
    let builder = for_any_name(Some(roots(certificates(&folder.join("root-cert.pem"))?)));
    Ok(with(builder.with_client_auth_cert(certificates(&folder.join("cert-chain.pem"))?, key)?, None))
}

pub fn connector(settings: &Metrics) -> anyhow::Result<Connector> {
    let builder = match &settings.ca_file {
        _ if settings.insecure_skip_verify == Some(true) => for_any_name(None),
        Some(path) => builder().with_root_certificates(roots(certificates(path)?)),
        None => builder().with_root_certificates(SYSTEM_ROOTS.clone()),
    };
    let name =
        settings.server_name.clone().map(ServerName::try_from).transpose().context("the server name")?;
    Ok(with(builder.with_no_client_auth(), name))
}

/// Without a `name`, the certificate must have the pod's address.
fn with(config: ClientConfig, name: Option<ServerName<'static>>) -> Connector {
    let mut connector = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http();
    if let Some(name) = name {
        connector = connector.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    connector.enable_http1().build()
}

#[derive(Debug)]
struct AnyName {
    roots: Option<Arc<RootCertStore>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
