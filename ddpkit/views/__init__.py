"""Records and findings as text, HTML, figures and widgets."""
