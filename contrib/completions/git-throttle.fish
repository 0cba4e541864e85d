# The program writes its own completions, so they always match it.
git-throttle completions fish | source
