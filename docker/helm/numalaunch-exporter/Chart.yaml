apiVersion: v2
name: numalaunch-exporter
description: Reports how every inference server on a node is bound to its CPUs and memory
type: application
version: 0.3.0
appVersion: 0.3.0
