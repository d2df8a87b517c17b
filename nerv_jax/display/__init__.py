"""Tables and pictures for notebooks. They take the page's text colour, so any theme suits."""
