"""Shows stored reports: the page, Markdown, CSV, JUnit and the terminal."""
