"""`pdcluster drill`: kills and freezes a fleet's processes under load, and checks the outcome."""
