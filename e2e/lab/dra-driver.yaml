# The double of NVIDIA's DRA driver, which the test of claims installs and removes. It needs Kubernetes 1.34.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.nvidia.com}
spec:
  selectors:
    - cel: {expression: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'"}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: dra-double, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: dra-double}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [create, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: dra-double}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dra-double}
subjects: [{kind: ServiceAccount, name: dra-double, namespace: kube-system}]
---
apiVersion: v1
kind: Pod
metadata: {name: dra-double, namespace: kube-system}
spec:
  nodeName: lab-node
  serviceAccountName: dra-double
  tolerations: [{operator: Exists}]
  containers:
    - name: driver
      image: localhost/gleaner-doubles:latest
      imagePullPolicy: Never
      command: [dra-double, --node-name=lab-node]
      volumeMounts:
        - {name: plugin, mountPath: /var/lib/kubelet/plugins/gpu.nvidia.com}
        - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
        - {name: cdi, mountPath: /var/run/cdi}
  volumes:
    - {name: plugin, hostPath: {path: /var/lib/kubelet/plugins/gpu.nvidia.com, type: DirectoryOrCreate}}
    - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
    - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
