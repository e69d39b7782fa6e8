"""What a finished study leaves in its run folder, and how it is shown.

`folder` writes and reads the files. `result` and `adaptation` define what they hold. `narrative` says in sentences what
a study did, and `scores` words its scores. `summary` joins those two as text, and `report` joins them as a page and as
the files for a paper. `rendering` fills the templates and draws every chart. `overlays` draws attention and masks on
images, and is the only module here that needs torch.
"""
