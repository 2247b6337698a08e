//! `podpick doctor`: checks a cluster's Istio Gateways, before or after they move to podpick.

mod filters;
mod gateway;
mod report;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use http::Request;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Secret, SecretKeySelector};
use kube::Api;
use kube::api::ListParams;
use podpick_admin::client::{admitted, ask};
use podpick_admin::status::Status;
use podpick_common::access::read_token;
use podpick_controller::kube::custom_api;
use podpick_render::address::Address;

pub use self::report::Report;
use crate::routes::{PoolRule, pool_rules};
use crate::{HTTP_ROUTE, ObjectName};
use podpick_render::gateway_flags::Service;

/// A NetworkPolicy drops the API server's packets without a word.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// A Gateway to check [default: each that routes to an InferencePool]
    #[arg(long, value_name = "NS/NAME")]
    gateway: Vec<ObjectName>,
    /// The Helm release of the controller
    #[arg(long, value_name = "NS/NAME", default_value = "podpick/podpick")]
    release: ObjectName,
    /// The controller's admin address, as after `kubectl port-forward` [default: through the API server]
    #[arg(long, value_name = "ADDR", value_parser = Address::of_admin)]
    admin: Option<Address>,
    /// A file with the controller's token, if its Secret cannot be read [default: $PODPICK_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

/// What the checks of all Gateways share.
struct Cluster {
    client: kube::Client,
    release: ObjectName,
    rules: Vec<PoolRule>,
    /// `None` if the controller cannot be asked.
    status: Option<Status>,
    token: Token,
}

/// What gateways must present to the controller.
enum Token {
    /// The mesh guards the controller instead.
    NotNeeded,
    /// With its value, if that could be read.
    Needed(Option<Vec<u8>>),
}

pub async fn examine(args: Args) -> anyhow::Result<Report> {
    let client = podpick_controller::kube::client().await?;
    let routes = custom_api(&client, HTTP_ROUTE, None).list(&ListParams::default()).await;
    let routes = routes.context("cannot list HTTPRoutes. Is the Gateway API installed?")?;
    let rules: Vec<_> = routes.iter().flat_map(pool_rules).collect();
    let mut gateways = BTreeSet::from_iter(args.gateway.clone());
    if gateways.is_empty() {
        gateways.extend(rules.iter().map(|rule| rule.gateway.clone()));
    }
    ensure!(!gateways.is_empty(), "no HTTPRoute leads to an InferencePool. Name a Gateway with --gateway");

    let mut report = Report::default();
    report.begin(format!("The controller {}", args.release));
    let token = token_of(&client, &args.release).await;
    let in_secret = match &token {
        Token::Needed(Some(bytes)) => Some(String::from_utf8_lossy(bytes).trim().to_owned()),
        _ => None,
    };
    let given = read_token(args.token_file.as_deref())?;
    let status = check_controller(&client, &args, in_secret.or(given).as_deref(), &mut report).await;
    let cluster = Cluster { client, release: args.release, rules, status, token };
    for name in &gateways {
        report.begin(format!("The Gateway {name}"));
        if let Err(error) = gateway::check(&cluster, name, &mut report).await {
            report.problem(
                format!("it could not be checked: {error:#}"),
                "Use a kubeconfig that may read that.",
            );
        }
    }
    Ok(report)
}

async fn ask_status(client: &kube::Client, args: &Args, token: Option<&str>) -> anyhow::Result<Status> {
    let request = |path: &str| admitted(Request::get(path), token).body(Vec::new());
    if let Some(admin) = &args.admin {
        return ask(admin, request("/status")?, STATUS_TIMEOUT).await;
    }
    let ObjectName { namespace, name } = &args.release;
    let port = Service::of_chart(name).admin_port;
    let answer = client
        .request(request(&format!("/api/v1/namespaces/{namespace}/services/{name}:{port}/proxy/status"))?);
    Ok(tokio::time::timeout(STATUS_TIMEOUT, answer).await.context("no answer in time")??)
}

async fn check_controller(
    client: &kube::Client,
    args: &Args,
    token: Option<&str>,
    report: &mut Report,
) -> Option<Status> {
    let ObjectName { namespace, name } = &args.release;
    let status = match ask_status(client, args, token).await {
        Ok(status) => status,
        Err(error) => {
            let advice = format!(
                "Before the install, that is as it should be. If it cannot be reached after it, run `kubectl -n {namespace} port-forward \
                 service/{name} 9090` and pass --admin 9090."
            );
            report.warning(format!("it cannot be asked, so some checks are left out: {error:#}"), advice);
            return None;
        }
    };
    report.ok(format!("it answers. Pools: {}, gateways: {}", status.pools.len(), status.gateways.len()));
    for error in &status.errors {
        report.problem(error, "`podpick status` shows when that is over.");
    }
    Some(status)
}

/// Goes by the environment of the release's Deployment. Before the install, it assumes the chart's default.
async fn token_of(client: &kube::Client, release: &ObjectName) -> Token {
    let deployments = Api::<Deployment>::namespaced(client.clone(), &release.namespace);
    let Some(pod) =
        deployments.get(&release.name).await.ok().and_then(|deployment| deployment.spec?.template.spec)
    else {
        return Token::Needed(None);
    };
    match pod.containers.iter().find_map(gateway::token_source) {
        Some(source) => Token::Needed(read_secret(client, &release.namespace, source).await.ok().flatten()),
        None => Token::NotNeeded,
    }
}

/// `None` if there is no such Secret or key.
async fn read_secret(
    client: &kube::Client,
    namespace: &str,
    source: &SecretKeySelector,
) -> kube::Result<Option<Vec<u8>>> {
    let secret = Api::<Secret>::namespaced(client.clone(), namespace).get_opt(&source.name).await?;
    Ok(secret.and_then(|secret| secret.data?.remove(&source.key)).map(|value| value.0))
}
