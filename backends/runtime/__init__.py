"""What every step backend shares: sizing, self-checks and the features that `StepBackend` composes."""
