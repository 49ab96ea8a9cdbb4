"""`kube-inject`: put the standalone launcher before the commands of Kubernetes manifests."""
