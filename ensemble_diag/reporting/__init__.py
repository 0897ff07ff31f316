"""The HTML report.

Each question on the page has a module, whose function `answer` computes the numbers and returns them as
sentences, tables and figures. `page` lists the questions and writes the file, and `scope` holds the splits
and the results that several questions share. To add a question, write such a module and list it in `page`.
"""

SUFFIXES = (".html", ".htm")  # The command checks its path against these before it imports matplotlib.
