#compdef git-throttle
# The program writes its own completions, so they always match it.
eval "$(git-throttle completions zsh)"
