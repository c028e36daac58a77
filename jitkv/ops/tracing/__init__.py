"""What keeps the ops right under torch.compile."""
