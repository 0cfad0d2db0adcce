"""From steps to a module: liveness, scratch, linking and assembly."""
