image:
  # Put before the repository, if it is set.
  registry: ""
  # Build it with `make image IMAGE=...`, and push it where your nodes can pull it.
  repository: localhost/gleaner
  # By default, the chart's appVersion.
  tag: ""
  # Such as sha256:..., in place of the tag.
  digest: ""
  # What it was built for, of amd64 and arm64. Its pods keep off other nodes. `make dist` sets this in the chart that it packages.
  architectures: [amd64]
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
  # As [{name: ...}]. Routers, replicas and workers use the same names, so copy these Secrets to their namespaces.
  pullSecrets: []

crds:
  # Install and upgrade the CRDs. They outlive an uninstall, and so do your objects.
  # Turn this off if you apply crds/ yourself.
  enabled: true

# The kubelet's --root-dir.
kubeletRoot: /var/lib/kubelet

# A Hugging Face mirror, for models that name no endpoint.
huggingFaceEndpoint: ""

log:
  # For the chart's own pods. A tracing filter, such as debug or info,gleaner_node=debug.
  level: info
  # text or json.
  format: text

operator:
  # One leads, and the rest stand by.
  replicas: 2
  # How long a leader that has gone silent is waited for, from 10s to 1h.
  leaseDuration: 15s
  # Of its container, and of the uninstall hook's.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  # Where it may run.
  nodeSelector:
    kubernetes.io/os: linux
  # The taints that it tolerates.
  tolerations: []
  # Without one, training pods can preempt it.
  priorityClassName: system-cluster-critical

router:
  # Routers for each online service.
  replicas: 2

# Lending cores: the cores agent, its watchdog and the device plugin.
cores:
  # Off, nothing is lent, and no pod can write cgroups.
  enabled: true
  # The time between looks at training.
  period: 10ms
  # The time between readings of a job's progress. The guard's windows are at least 20 times this.
  progressPeriod: 500ms
  # The kubelet's podLogsDir, from which step numbers are read on the node. Leave it empty to read no logs.
  podLogs: /var/log/pods
  # How long training's demand must stay low before cores are lent.
  lendAfter: 10s
  # How long a borrower may have no cores before it is evicted.
  evictAfter: 60s
  # The most processes and threads that one borrower may have.
  maxThreads: 2048
  # The nodes that get this agent.
  nodeSelector:
    kubernetes.io/os: linux

# Governing clocks: the GPUs agent, which is privileged, and its watchdog.
gpus:
  # Off, clocks stay at their defaults and no pod is privileged. GPU replicas are still planned and run.
  enabled: true
  # The shortest time between readings of a server's load, or of a GPU. A loose target or a slow page makes it longer.
  period: 50ms
  # How long a lower clock must have been enough before it is set.
  lowerAfter: 100ms
  # Where on the host to look for NVIDIA's driver, in order. Each is the root of a file tree, or the folder of libnvidia-ml.so.1.
  driverRoots: [/run/nvidia/driver, /]
  # A node gets this agent if it has any of these labels. An empty value stands for any value, and null removes a label.
  nodeLabels:
    nvidia.com/gpu.present: "true"
    feature.node.kubernetes.io/pci-10de.present: "true"
    feature.node.kubernetes.io/pci-0302_10de.present: "true"
    feature.node.kubernetes.io/pci-0300_10de.present: "true"
    cloud.google.com/gke-accelerator: ""
    k8s.amazonaws.com/accelerator: ""
    eks.amazonaws.com/instance-gpu-manufacturer: nvidia
    karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
    kubernetes.azure.com/accelerator: nvidia
    extensions.talos.dev/nvidia-container-toolkit-production: ""
    extensions.talos.dev/nvidia-container-toolkit-lts: ""
  # It must have all of these too.
  nodeSelector:
    kubernetes.io/os: linux

# What both agents share.
agents:
  # For each container. Set no CPU limit: a throttled agent is late to give cores back.
  resources:
    requests: {cpu: 40m, memory: 32Mi}
  # The taints that they tolerate.
  tolerations:
    - operator: Exists
  # An agent that is preempted protects nothing.
  priorityClassName: system-node-critical

watchdog:
  # How long an agent may go without a heartbeat before it is killed.
  timeout: 4s

uninstall:
  # How long `helm uninstall` waits for borrowers to drain.
  timeout: 90s

rbac:
  # Let those who may view or edit a namespace do the same to its Gleaner objects.
  aggregate: true
  # Admission policies that hold each agent to its own node, and the operator to its own pods. Another lets only the operator
  # describe the pod of `gleaner fetch`. Without it, whoever may write ConfigMaps can choose that pod's image and Secrets.
  admissionPolicies: true

# These need the Prometheus operator's CRDs, or Grafana's sidecar, as kube-prometheus-stack has.
monitoring:
  serviceMonitors:
    # Scrape the operator, the agents and every router.
    enabled: false
    # What your Prometheus selects them by, such as {release: kube-prometheus-stack}.
    labels: {}
    # At most a minute, since the alerts and dashboards take rates over a few.
    interval: 30s
  alerts:
    # Create a PrometheusRule from files/alerts.yaml.
    enabled: false
    # What your Prometheus selects it by.
    labels: {}
    # Where your team reads docs/runbook.md.
    runbookUrl: docs/runbook.md
  dashboards:
    # Create a ConfigMap for each file in dashboards/.
    enabled: false
    # What Grafana's sidecar selects them by.
    labels: {grafana_dashboard: "1"}
    # Such as {grafana_folder: Gleaner}.
    annotations: {}
    # By default, the release's.
    namespace: ""

# For namespaces that deny all traffic by default. See docs/security.md.
networkPolicies:
  # Allow what the operator and the agents need, in the release's namespace.
  enabled: false
  # Those with Gleaner objects. List only ones that already deny by default, since a policy isolates the pods that it selects.
  namespaces: []
  # Who may call the services there, as NetworkPolicy peers. By default, the same namespace.
  clients:
    - podSelector: {}
  # Who may scrape metrics, as NetworkPolicy peers.
  prometheus:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}
  # The TCP ports, at any address, of the API server, BMCs, model hubs and S3.
  egressPorts: [443, 6443]
