"""The PDCluster and PDPool resources. The CRDs in crds/ are generated from these models."""
