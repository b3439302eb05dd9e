"""What `serve RUN` offers to people: questions, chat completions, feedback and a page.

`OUTRIDER_ASK_TOKEN` opens these routes and no others, so none of them may show what another person asked.
"""
