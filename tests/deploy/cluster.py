"""A real Kubernetes control plane, with its own credentials, on an address of this machine only."""

import contextlib
import json
import secrets
import shutil

import yaml

from stallwatch.settings.kubernetes import KubernetesSettings
from tests.deploy.tools import attempt, output, program
from tests.scenarios import harness


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, address="127.0.0.1", port=None):
        super().__init__()
        self.folder, self.address, self.port = folder, address, port or harness.free_port()
        self.url, self.kubeconfig = f"https://{address}:{self.port}", folder / "kubeconfig"
        homes = dict.fromkeys(
            ("KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"), folder / "home"
        )
        self.env = harness.environment(KUBECONFIG=self.kubeconfig, NO_PROXY="*", no_proxy="*", **homes)

    def start(self, name, *arguments, **flags):
        command = [program(name), *arguments, *(f"--{key.replace('_', '-')}={x}" for key, x in flags.items())]
        return self.enter_context(harness.Started(command, self.folder, name, self.env))

    def start_api_server(self, mutating_policies=True):
        """Kubernetes 1.34 serves MutatingAdmissionPolicy only if asked."""
        switch = str(mutating_policies).lower()
        folder, token = self.folder, secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        output("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        output(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 2, "-subj", "/CN=test"),
            *("-addext", f"subjectAltName=IP:{self.address}", "-keyout", folder / "tls.key", "-out", folder / "ca.crt"),
        )
        trust = {"server": self.url, "certificate-authority": str(folder / "ca.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": trust}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        self.kubeconfig.chmod(0o600)
        clients, peers = (f"http://127.0.0.1:{harness.free_port()}" for _ in range(2))
        self.start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        self.api_server = self.start(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address=self.address,
            advertise_address=self.address,
            secure_port=self.port,
            endpoint_reconciler_type="none",
            tls_cert_file=folder / "ca.crt",
            tls_private_key_file=folder / "tls.key",
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            allow_privileged="true",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=folder / "accounts.key",
            service_account_signing_key_file=folder / "accounts.key",
            kubelet_preferred_address_types="InternalIP",
            feature_gates=f"MutatingAdmissionPolicy={switch}",
            runtime_config=f"admissionregistration.k8s.io/v1beta1={switch}",
        )
        harness.wait_until(
            lambda: self.try_kubectl("get", "--raw", "/readyz").returncode == 0, lambda: self.api_server.stderr[-3000:]
        )

    def try_kubectl(self, *arguments, **options):
        return attempt("kubectl", *arguments, env=self.env, **options)

    def kubectl(self, *arguments, **options):
        return output("kubectl", *arguments, env=self.env, **options)

    def helm(self, *arguments):
        return output("helm", *arguments, env=self.env)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def create(self, namespace, *manifests):
        self.kubectl("create", "-n", namespace, "--validate=strict", "-f-", input=yaml.safe_dump_all(manifests))

    def validate(self, namespace, *manifests):
        """Helm's own checks pass unknown fields and bad values."""
        flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        return self.try_kubectl("create", "-n", namespace, *flags, "-f-", input=yaml.safe_dump_all(manifests))

    def add_definitions(self, path):
        """Returns once clients can use them. `kubectl wait` would fail on one that has no conditions yet."""
        self.kubectl("create", "-f", path)
        for definition in json.loads(path.read_text())["items"]:
            harness.wait_until(lambda spec=definition["spec"]: self.serves(spec), definition["metadata"]["name"])

    def serves(self, spec):
        """Discovery and the OpenAPI document are updated apart, and kubectl and Helm read both."""
        group, names, (version,) = spec["group"], spec["names"], spec["versions"]
        discovered = self.try_kubectl("api-resources", "--api-group", group, "-o", "name").stdout.split()
        document = self.try_kubectl("get", "--raw", f"/openapi/v3/apis/{group}/{version['name']}").stdout
        return f"{names['plural']}.{group}" in discovered and f'"{names["kind"]}"' in document

    def may(self, namespace, account, verb, resource):
        user = f"system:serviceaccount:{namespace}:{account}"
        result = self.try_kubectl("auth", "can-i", "--as", user, verb, resource)
        assert result.stdout.strip() in ("yes", "no"), result.stderr
        return result.returncode == 0

    def add_namespace(self, name, pod_security="privileged"):
        labels = {f"pod-security.kubernetes.io/{mode}": pod_security for mode in ("enforce", "warn")}
        self.create(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        self.try_kubectl("create", "-n", name, "serviceaccount", "default")  # unless a controller has

    def settings_of(self, namespace, account, *flags):
        """What a pod of that ServiceAccount would find."""
        folder = self.folder / secrets.token_hex(4)
        folder.mkdir()
        (folder / "token").write_text(self.kubectl("create", "token", "-n", namespace, account, *flags))
        shutil.copy(self.folder / "ca.crt", folder)
        return KubernetesSettings(enabled=True, api_server=self.url, credentials=folder)
