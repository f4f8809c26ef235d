"""What `calibrate` measured on a device, as it is stored."""
