"""Units, sensitivities, accounting and noise: all that a privacy guarantee rests on."""
