//! TLS to a metrics page.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_rustls::TlsConnector;

use crate::model::Metrics;

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| roots(rustls_native_certs::load_native_certs().certs));

fn roots(certificates: Vec<CertificateDer<'static>>) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    Arc::new(store)
}

/// Reads the CA file anew, so that a renewed one takes effect with the next connection.
pub fn connector(settings: &Metrics, ip: IpAddr) -> anyhow::Result<(TlsConnector, ServerName<'static>)> {
    #[expect(deprecated, reason = "it takes ring, which kube has brought in already")]
    let builder = ClientConfig::builder();
    let algorithms = builder.crypto_provider().signature_verification_algorithms;
    let builder = match &settings.ca_file {
        _ if settings.insecure_skip_verify == Some(true) => {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
        }
        Some(path) => {
            let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
            let roots = roots(certificates.with_context(|| path.display().to_string())?);
            ensure!(!roots.is_empty(), "{} has no PEM certificate", path.display());
            builder.with_root_certificates(roots)
        }
        None => builder.with_root_certificates(SYSTEM_ROOTS.clone()),
    };
    let name = settings
        .server_name
        .clone()
        .map_or(Ok(ip.into()), ServerName::try_from)
        .context("the server name")?;
    Ok((Arc::new(builder.with_no_client_auth()).into(), name))
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
