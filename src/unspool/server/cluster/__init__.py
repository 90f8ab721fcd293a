"""Replicas on Ray Serve, behind one address. `deployment.deployed` is the way in."""
