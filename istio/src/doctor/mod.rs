//! `podpick doctor`: checks a cluster's Gateways and their pools, before or after they move to podpick.

mod filters;
mod gateway;
mod pools;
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
    is_installed: bool,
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
    let deployments = Api::<Deployment>::namespaced(client.clone(), &args.release.namespace);
    let deployment = deployments.get(&args.release.name).await.ok();
    let token = token_of(&client, &args.release, deployment.as_ref()).await;
    let in_secret = match &token {
        Token::Needed(Some(bytes)) => Some(String::from_utf8_lossy(bytes).trim().to_owned()),
        _ => None,
    };
    let given = read_token(args.token_file.as_deref())?;
    let answer = ask_status(&client, &args, in_secret.or(given).as_deref()).await;
    match &answer {
        Ok(status) => check_status(status, &mut report),
        Err(error) => explain_silence(&args, deployment.as_ref(), &in_words(error), &mut report),
    }
    let (status, is_installed) = (answer.ok(), deployment.is_some());
    let cluster = Cluster { client, release: args.release, rules, status, is_installed, token };
    for name in &gateways {
        report.begin(format!("The Gateway {name}"));
        if let Err(error) = gateway::check(&cluster, name, &mut report).await {
            report.problem(
                format!("it could not be checked: {}", in_words(&error)),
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

fn check_status(status: &Status, report: &mut Report) {
    report.ok(format!("it answers. Pools: {}, gateways: {}", status.pools.len(), status.gateways.len()));
    for error in &status.errors {
        report.problem(error, "`podpick status` shows when that is over.");
    }
}

fn explain_silence(args: &Args, deployment: Option<&Deployment>, cause: &str, report: &mut Report) {
    let ObjectName { namespace, name } = &args.release;
    let ready_pods = deployment
        .map(|deployment| deployment.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0));
    let look = format!(
        "Gateways get no news of pods meanwhile. Look at `kubectl -n {namespace} describe deployment {name}`."
    );
    match (&args.admin, ready_pods) {
        (Some(admin), _) => report.problem(format!("it does not answer at {admin}: {cause}"), look),
        (None, Some(0)) => report.problem("it is installed, and none of its pods is ready", look),
        (None, Some(_)) => report.warning(
            format!("it is ready, but it cannot be asked through the API server, so some checks are left out: {cause}"),
            format!("Run `kubectl -n {namespace} port-forward service/{name} 9090`, and pass --admin 9090."),
        ),
        (None, None) => report.warning(
            "it cannot be asked, since its Deployment was not found. Some checks are left out",
            "Before the install, that is as it should be. Otherwise name it with --release.",
        ),
    }
}

/// The innermost cause. The client's own text for an error of the API server has its whole structure.
fn in_words(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => status.message.clone(),
        _ => error.root_cause().to_string(),
    }
}

/// Goes by the environment of the release's Deployment. Before the install, it assumes the chart's default.
async fn token_of(client: &kube::Client, release: &ObjectName, deployment: Option<&Deployment>) -> Token {
    let Some(pod) = deployment.and_then(|deployment| deployment.spec.as_ref()?.template.spec.as_ref()) else {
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
