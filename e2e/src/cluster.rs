//! kubectl and helm.

use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{eventually, node, process::run};

pub const NODE: &str = "lab-node";
pub const SYSTEM: Namespace = Namespace("gleaner-system");

/// Runs kubectl with the arguments, which are split at spaces.
pub fn kubectl(arguments: &str) -> Result<String> {
    run("kubectl", &arguments.split_whitespace().collect::<Vec<_>>(), "")
}

pub fn get(what: &str) -> Result<Value> {
    Ok(serde_json::from_str(&kubectl(&format!("get {what} --output json"))?)?)
}

pub fn allocatable(resource: &str) -> Result<u32> {
    Ok(get(&format!("node {NODE}"))?["status"]["allocatable"][resource].as_str().unwrap_or("0").parse()?)
}

pub fn install() -> Result<()> {
    install_with("helm", "charts/gleaner")
}

/// Installs the chart and waits until it is ready. `program` is `helm` or `helm3`, and `chart` may be followed by more
/// arguments.
pub fn install_with(program: &str, chart: &str) -> Result<()> {
    helm(program, &format!("upgrade --install gleaner --create-namespace --values e2e/lab/values.yaml {chart}"))?;
    eventually("the operator and both agents are ready", || {
        ["operator", "agent-cores", "agent-gpus"].into_iter().try_for_each(|name| component(name).map(drop))
    })
}

/// Sets the cluster's `GleanerConfig`. `spec` has its fields, as in a YAML flow mapping.
pub fn configure(spec: &str) -> Result<()> {
    let head = "apiVersion: gleaner.dev/v1alpha1, kind: GleanerConfig, metadata: {name: default}";
    SYSTEM.apply(&format!("{{{head}, spec: {{{spec}}}}}")).map(drop)
}

pub fn uninstall() -> Result<()> {
    helm("helm", "uninstall gleaner --ignore-not-found")?;
    eventually("Gleaner's pods have gone", || {
        let left = SYSTEM.kubectl("get pods --output name")?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
}

/// Returns the pod of one of the chart's components, if it is ready.
pub fn component(name: &str) -> Result<Value> {
    SYSTEM.ready_pod(&format!("app.kubernetes.io/component={name}"))
}

pub fn helm(program: &str, arguments: &str) -> Result<String> {
    run(program, &arguments.split_whitespace().chain(["--namespace", SYSTEM.0]).collect::<Vec<_>>(), "")
}

/// Returns the text at a JSON pointer, or an empty string.
pub fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// Succeeds if the object has this condition with this status and reason, such as `Ready=True/Serving`.
pub fn has_condition(object: &Value, wanted: &str) -> Result<()> {
    let conditions = &object["status"]["conditions"];
    let describe = |it: &Value| format!("{}={}/{}", text(it, "/type"), text(it, "/status"), text(it, "/reason"));
    ensure!(
        conditions.as_array().into_iter().flatten().any(|it| describe(it).starts_with(wanted)),
        "{wanted} is not among {conditions}"
    );
    Ok(())
}

#[derive(Clone, Copy)]
pub struct Namespace(pub &'static str);

impl Namespace {
    pub fn create(name: &'static str) -> Result<Self> {
        kubectl(&format!("create namespace {name}"))?;
        let namespace = Self(name);
        eventually(&format!("the namespace {name} exists"), || namespace.get("serviceaccount default"))?;
        Ok(namespace)
    }

    pub fn kubectl(self, arguments: &str) -> Result<String> {
        kubectl(&format!("--namespace {} {arguments}", self.0))
    }

    pub fn apply(self, manifest: &str) -> Result<String> {
        run("kubectl", &["--namespace", self.0, "apply", "--filename", "-"], manifest)
    }

    /// Merges `fields`, which is YAML, into the object's spec.
    pub fn patch(self, object: &str, fields: &str) -> Result<()> {
        let object = object.replace(' ', "/");
        let patch = format!("spec: {fields}");
        run("kubectl", &["--namespace", self.0, "patch", &object, "--type=merge", "--patch", &patch], "").map(drop)
    }

    pub fn exec(self, pod: &str, script: &str) -> Result<String> {
        run("kubectl", &["--namespace", self.0, "exec", pod, "--", "sh", "-c", script], "")
    }

    pub fn apply_example(self, name: &str) -> Result<String> {
        self.kubectl(&format!("apply --filename examples/{name}.yaml"))
    }

    pub fn get(self, what: &str) -> Result<Value> {
        get(&format!("--namespace {} {what}", self.0))
    }

    pub fn pods(self, selector: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(&format!("pods --selector {selector}"))?["items"].take())?)
    }

    pub fn ready_pod(self, selector: &str) -> Result<Value> {
        let mut pods = self.pods(selector)?.into_iter();
        let pod =
            pods.find(|pod| pod["metadata"]["deletionTimestamp"].is_null() && has_condition(pod, "Ready=True").is_ok());
        pod.with_context(|| format!("no pod with {selector} is ready"))
    }

    pub fn wait_for(self, object: &str, condition: &str) -> Result<Value> {
        eventually(&format!("{object} has {condition}"), || {
            let object = self.get(object)?;
            has_condition(&object, condition).map(|()| object)
        })
    }

    /// Returns a Service's URL by its cluster IP, which is routed through the node's kube-proxy.
    pub fn service_url(self, name: &str) -> Result<String> {
        Ok(format!("http://{}", text(&self.get(&format!("service {name}"))?, "/spec/clusterIP")))
    }
}

/// Installs Gleaner, and runs a test in a new namespace.
pub fn in_namespace(name: &'static str, test: impl FnOnce(Namespace) -> Result<()>) -> Result<()> {
    install()?;
    let namespace = Namespace::create(name)?;
    let mut tidy = Tidy { namespace, has_passed: false };
    test(namespace)?;
    tidy.has_passed = true;
    Ok(())
}

/// When dropped, this shows the evidence of any failure, and leaves the lab fit for the next test.
pub struct Tidy {
    pub namespace: Namespace,
    pub has_passed: bool,
}

impl Drop for Tidy {
    fn drop(&mut self) {
        if !self.has_passed {
            show_evidence(self.namespace);
        }
        _ = node::shell("systemctl start kubelet");
        _ = delete_namespaces(&[self.namespace.0]);
    }
}

/// Deletes the namespaces, and waits until they have gone.
pub fn delete_namespaces(names: &[&'static str]) -> Result<()> {
    kubectl(&format!("delete namespace {} --ignore-not-found --wait=false", names.join(" ")))?;
    names
        .iter()
        .try_for_each(|name| eventually(&format!("the namespace {name} has gone"), || has_gone(Namespace(name))))
}

/// Fails while the namespace exists. Kubernetes looks at a namespace that still has pods only after half their grace,
/// which is minutes for routers and GPU replicas, or when it changes. So each call changes it.
pub fn has_gone(Namespace(name): Namespace) -> Result<()> {
    _ = kubectl(&format!("annotate namespace {name} --overwrite awaited={}", UNIX_EPOCH.elapsed()?.as_secs()));
    ensure!(kubectl(&format!("get namespace {name} --ignore-not-found"))?.is_empty(), "it is still there");
    Ok(())
}

pub fn show_evidence(Namespace(name): Namespace) {
    for command in [
        "get pods --all-namespaces --output wide".into(),
        format!("get nodeplan {NODE} --output yaml"),
        format!("get gtj,gon,goff --namespace {name} --output jsonpath={{..status.conditions}}"),
        format!("get events --namespace {name} --field-selector type=Warning"),
        "logs --namespace gleaner-system --selector app.kubernetes.io/name=gleaner --all-containers --prefix --tail 20"
            .into(),
    ] {
        eprintln!("$ kubectl {command}\n{}", kubectl(&command).unwrap_or_else(|error| error.to_string()));
    }
}
