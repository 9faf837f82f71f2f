"""Writing the trained codes and scales for a runtime. A new target is one module here."""
