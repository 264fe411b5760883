apiVersion: v2
name: slotserve
description: One model behind one address, on NVIDIA, Ascend and CPU nodes together
type: application
version: 0.2.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
