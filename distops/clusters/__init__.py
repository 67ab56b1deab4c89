"""Where machines come from: one file for each way. They describe, and start nothing."""
