apiVersion: v2
name: gleaner
description: Lends training's idle CPU cores to inference, and runs GPU inference for the least energy
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [gpu, inference, colocation, energy]
