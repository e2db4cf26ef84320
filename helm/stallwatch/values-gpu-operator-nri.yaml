# For NVIDIA's GPU Operator with its NRI plugin, where there is no runtime class.
# The plugin serves only the Operator's namespace and those in the toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES.
agent:
  podAnnotations: {nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all}
  # See values-gpu-operator.yaml for an Operator before 26.7.
  nodeSelector: {nvidia.com/gpu.deploy.client: "true"}
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical
  gpu:
    waitFor: /run/nvidia/validations/toolkit-ready
  settings:
    gpu: {pci_devices: /sys/bus/pci/devices}
