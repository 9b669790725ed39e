"""The user's text: `records` reads files and data sets, `documents` finds a record's text, and `text` samples it."""
