"""Put on the import path, so that children find these before the packages of the same names."""
