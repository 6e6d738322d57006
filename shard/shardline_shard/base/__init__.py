"""What every floor shares: settings, errors, a step's plan and the kinds of state."""
