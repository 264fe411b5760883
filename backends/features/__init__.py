"""What every step backend gains from being written against `Ops`. `StepBackend` composes these."""
