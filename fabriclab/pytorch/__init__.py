"""What runs inside a rank of `fabriclab torchrun`. Nothing else imports it, or PyTorch."""
