"""From requests to tokens: admission, scheduling, pages, the step and sampling."""
