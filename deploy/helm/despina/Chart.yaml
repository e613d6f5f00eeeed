apiVersion: v2
name: despina
description: An OpenAI-compatible inference server on NVIDIA Triton
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
