//! Runs a DaemonSet's pod as a kubelet would: on the image's files, with the pod's arguments,
//! variables, volumes, capabilities and service account, and under our seccomp profile.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use ringway_tests::kube::{ControlPlane, NODE};
use ringway_tests::*;
use rustix::process::Pid;

use super::{read_shipped, shipped};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub(super) struct Kubelet<'a> {
    lab: &'a Lab,
    api: &'a ControlPlane<'a>,
    host_ips: [IpAddr; 2],
}

pub(super) struct Pod {
    pub(super) process: Process,
    container: Value,
    host_ip: IpAddr,
}

impl<'a> Kubelet<'a> {
    pub(super) fn new(lab: &'a Lab, api: &'a ControlPlane<'a>, host_ips: [IpAddr; 2]) -> Self {
        let mut gather = lab.command(shipped("container/gather"));
        lab.spawn(gather.arg(binary("ringway")).arg("image"))
            .finish_within(secs(60))
            .success();
        lab.write("seccomp.bpf", compile_profile());
        Self { lab, api, host_ips }
    }

    /// Starts the pod, and waits until it is ready.
    pub(super) fn run(&self, daemon_set: &Value) -> Pod {
        let spec = &daemon_set["spec"]["template"]["spec"];
        let container = &spec["containers"][0];
        assert_eq!(spec["hostNetwork"], true);
        let namespace = text(&daemon_set["metadata"]["namespace"]);

        let mut command = self.lab.command("bwrap");
        let options = "--unshare-pid --as-pid-1 --die-with-parent --bind image / --proc /proc \
                       --dev /dev --cap-drop ALL";
        command.args(options.split_whitespace());
        if let Some(name) = spec["serviceAccountName"].as_str() {
            command.args(["--ro-bind", &self.write_account(namespace, name), ACCOUNT]);
        }
        // Our profile is for Ringway, which is the image's entry point.
        let program = match container["command"][0].as_str() {
            Some(program) => format!("/usr/sbin/{program}"),
            None => {
                command.args(["--seccomp", "0"]);
                "/usr/bin/ringway".to_owned()
            }
        };
        for capability in items(&container["securityContext"]["capabilities"]["add"]) {
            command.args(["--cap-add", &format!("CAP_{}", text(capability))]);
        }
        for mount in items(&container["volumeMounts"]) {
            let volume = items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"]);
            command
                .arg("--dev-bind")
                .arg(self.provide(namespace, volume.unwrap()))
                .arg(text(&mount["mountPath"]));
        }
        command
            .args(["--remount-ro", "/", &program])
            .args(arguments(container, self.host_ips))
            .envs(variables(container, self.host_ips))
            .env("KUBERNETES_SERVICE_HOST", self.api.address.to_string())
            .env("KUBERNETES_SERVICE_PORT", "6443")
            .stdin(File::open(self.lab.path("seccomp.bpf")).unwrap());

        let mut pod = Pod {
            process: self.lab.spawn(&mut command),
            container: container.clone(),
            host_ip: self.host_ips[0],
        };
        eventually("the pod is ready", || {
            assert!(pod.process.is_running(), "the pod ended at start");
            container["readinessProbe"].is_null() || pod.passes("readinessProbe")
        });
        pod
    }

    /// Makes a volume, and returns its path on the host.
    fn provide(&self, namespace: &str, volume: &Value) -> PathBuf {
        let host_path = &volume["hostPath"];
        if host_path["type"] == "CharDevice" {
            return text(&host_path["path"]).into();
        }
        let source = volume["configMap"]["name"]
            .as_str()
            .map(|name| ("configmap", name));
        let source = source.or(volume["secret"]["secretName"]
            .as_str()
            .map(|name| ("secret", name)));
        let folder = match host_path["path"].as_str() {
            Some(path) => format!("host{path}"),
            None => format!(
                "volumes/{}",
                source.map_or(text(&volume["name"]), |(_, name)| name)
            ),
        };
        fs::create_dir_all(self.lab.path(&folder)).unwrap();
        if let Some((kind, name)) = source {
            let object = self
                .api
                .get(&format!("/api/v1/namespaces/{namespace}/{kind}s/{name}"));
            for (file, contents) in object["data"].as_object().unwrap() {
                let path = format!("{folder}/{file}");
                self.lab.write(&path, text(contents));
                if kind == "secret" {
                    let decoded = self
                        .lab
                        .run("base64", &format!("--decode {path}"))
                        .success();
                    self.lab.write(&path, decoded);
                }
            }
        }
        self.lab.path(&folder)
    }

    /// Writes a service account's files, and returns their folder.
    fn write_account(&self, namespace: &str, name: &str) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let issued = self.api.create(&path, &json!({"spec": {}}));
        let folder = format!("account-{name}");
        for (file, contents) in [
            ("token", text(&issued["status"]["token"])),
            ("namespace", namespace),
            ("ca.crt", &self.lab.read("api.crt")),
        ] {
            self.lab.write(&format!("{folder}/{file}"), contents);
        }
        folder
    }
}

impl Pod {
    pub(super) fn passes(&self, probe: &str) -> bool {
        passes(&self.container[probe], self.host_ip)
    }

    /// Sends SIGTERM, and returns its log.
    pub(super) fn terminate(mut self) -> String {
        let sandbox = self.process.threads()[0].0.as_raw_nonzero();
        let child = fs::read_to_string(format!("/proc/{sandbox}/task/{sandbox}/children")).unwrap();
        let pid = Pid::from_raw(child.trim().parse().unwrap()).unwrap();
        rustix::process::kill_process(pid, Signal::TERM).unwrap();
        self.process.finish().failure(0, &[])
    }
}

pub(super) fn passes(probe: &Value, host_ip: IpAddr) -> bool {
    let get = &probe["httpGet"];
    let host = get["host"].as_str().map_or(host_ip, ip);
    let server = SocketAddr::new(host, get["port"].as_u64().unwrap() as u16);
    http::request(server, "GET", text(&get["path"])).is_ok_and(|answer| answer.status == 200)
}

/// Returns the container's arguments, with each `$(NAME)` replaced.
pub(super) fn arguments(container: &Value, host_ips: [IpAddr; 2]) -> Vec<String> {
    let variables = variables(container, host_ips);
    let expand = |argument| {
        variables
            .iter()
            .fold(text(argument).to_owned(), |argument, (name, value)| {
                argument.replace(&format!("$({name})"), value)
            })
    };
    items(&container["args"]).map(expand).collect()
}

fn variables(container: &Value, [first, second]: [IpAddr; 2]) -> BTreeMap<&str, String> {
    let value = |variable: &Value| match text(&variable["valueFrom"]["fieldRef"]["fieldPath"]) {
        "spec.nodeName" => NODE.to_owned(),
        "status.hostIP" => first.to_string(),
        "status.hostIPs" => format!("{first},{second}"),
        field => panic!("the downward API's {field} is not known here"),
    };
    let variables = container["env"].as_array().into_iter().flatten();
    variables
        .map(|variable| (text(&variable["name"]), value(variable)))
        .collect()
}

/// seccomp.json as a BPF program.
fn compile_profile() -> Vec<u8> {
    let profile: Value = serde_json::from_str(&read_shipped("container/seccomp.json")).unwrap();
    let compile = |rules: &[Value]| {
        let filters = json!({"main": {
            "mismatch_action": {"errno": profile["defaultErrnoRet"]},
            "match_action": "allow",
            "filter": rules,
        }});
        let architecture = std::env::consts::ARCH.try_into().unwrap();
        seccompiler::compile_from_json(filters.to_string().as_bytes(), architecture)
    };
    let condition = |argument: &Value| {
        let (op, value) = match text(&argument["op"]) {
            "SCMP_CMP_EQ" => (json!("eq"), &argument["value"]),
            "SCMP_CMP_MASKED_EQ" => (
                json!({"masked_eq": argument["value"]}),
                &argument["valueTwo"],
            ),
            op => panic!("{op} is not known here"),
        };
        json!({"index": argument["index"], "type": "qword", "op": op, "val": value})
    };
    let mut rules = Vec::new();
    for group in items(&profile["syscalls"]) {
        assert_eq!(group["action"], "SCMP_ACT_ALLOW");
        let conditions = group["args"]
            .as_array()
            .map(|all| Vec::from_iter(all.iter().map(condition)));
        rules.extend(
            items(&group["names"]).map(|name| json!({"syscall": name, "args": conditions})),
        );
    }
    // Runtimes skip the calls that an architecture lacks. x86-64 has them all, so there a name
    // that is not known is a mistake.
    rules
        .retain(|rule| cfg!(target_arch = "x86_64") || compile(std::slice::from_ref(rule)).is_ok());
    let bytes = |step: &seccompiler::sock_filter| {
        [
            &step.code.to_ne_bytes()[..],
            &[step.jt, step.jf],
            &step.k.to_ne_bytes(),
        ]
        .concat()
    };
    compile(&rules).unwrap()["main"]
        .iter()
        .flat_map(bytes)
        .collect()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[track_caller]
fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}
