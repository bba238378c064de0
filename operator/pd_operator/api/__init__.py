"""The PDCluster and PDPool resources: their models, which are the single source of crds/."""
