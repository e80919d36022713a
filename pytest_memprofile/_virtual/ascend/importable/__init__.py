"""Put on the import path, so that children find this torch_npu before the real one."""
