"""The networks of ControlNets, IP-Adapters and upscalers."""
