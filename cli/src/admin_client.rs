//! The flags by which commands find a controller, and their requests to it.

use std::path::PathBuf;
use std::time::Duration;

use http::request::Builder;
use http::{Method, Request, header};
use podpick_admin::client::{admitted, ask};
use podpick_common::access::read_token;
use podpick_common::http::REQUEST_TIMEOUT;
use podpick_render::address::Address;
use serde::de::DeserializeOwned;

use crate::flags::DEFAULT_ADMIN;

#[derive(clap::Args)]
#[group(skip)]
pub struct AdminClient {
    /// The controller's admin address
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADMIN, value_parser = Address::of_admin)]
    admin: Address,
    /// A file with the controller's token, if it has one [default: $PODPICK_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl AdminClient {
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        ask(&self.admin, self.request(Method::GET, path)?.body(Vec::new())?, REQUEST_TIMEOUT).await
    }

    /// The route's own work may take as long as `work`.
    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: Vec<u8>,
        work: Duration,
    ) -> anyhow::Result<T> {
        let request = self.request(Method::POST, path)?.header(header::CONTENT_TYPE, "application/json");
        ask(&self.admin, request.body(body)?, work + REQUEST_TIMEOUT).await
    }

    fn request(&self, method: Method, path: &str) -> anyhow::Result<Builder> {
        let token = read_token(self.token_file.as_deref())?;
        Ok(admitted(Request::builder().method(method).uri(path), token.as_deref()))
    }
}
