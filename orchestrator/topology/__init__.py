"""From a topology file to what each device is told."""
