"""The analyses find facts about the IR. Each file answers one question, and none rewrites anything."""
