"""From arrays to checked work, and the engine that runs its passes."""
