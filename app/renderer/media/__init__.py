"""Images, videos and files, as the text and pictures of a prompt.

`attachments.py` runs in the Renderer. The other modules run in its child processes.
"""
