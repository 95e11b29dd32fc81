# What the lab has before Gleaner is installed: GPU doubles, the rest of a fleet, and storage.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gpu-double, namespace: kube-system}
spec:
  selector: {matchLabels: {app: gpu-double}}
  template:
    metadata: {labels: {app: gpu-double}}
    spec:
      nodeSelector: {kubernetes.io/hostname: lab-node}
      tolerations: [{operator: Exists}]
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: driver
          image: localhost/gleaner-doubles:latest
          imagePullPolicy: Never
          command: [gpu-double]
          volumeMounts:
            - {name: driver, mountPath: /run/nvidia/driver}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
      volumes:
        - {name: driver, hostPath: {path: /run/nvidia/driver, type: DirectoryOrCreate}}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
---
# No kubelet stands behind this Node. It has no CPU, so that only a GPU replica fits, and its name
# and its one GPU would win any tie with lab-node.
apiVersion: v1
kind: Node
metadata:
  name: a-stand-in
  labels: {nvidia.com/gpu.product: Tesla-V100-SXM2-16GB}
spec:
  taints: [{key: nvidia.com/gpu, value: present, effect: NoSchedule}]
status:
  capacity: {nvidia.com/gpu: 1, pods: 10}
  allocatable: {nvidia.com/gpu: 1, pods: 10}
  conditions: [{type: Ready, status: "True", reason: StandIn}]
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: a}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  hostPath: {path: /srv/volumes/a}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: b}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  hostPath: {path: /srv/volumes/b}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: c}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  hostPath: {path: /srv/volumes/c}
---
# These two stand for the Prometheus operator's, and check nothing.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: prometheusrules.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PrometheusRule, plural: prometheusrules}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
