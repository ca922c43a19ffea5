"""Write a bundle's model card and HTML report, and move the finished bundle into its output folder."""
