"""Deciding what each step computes, and applying its results. Start at `scheduler.py`.

scheduler     admits, schedules, updates and preempts
waiting       the queue, in a line for each tenant
shares        which tenant gets a slot and pages, and which must give them up
turns         which tenant gets a step's prompt tokens
slots         the running sequences, as arrays
planner       which spans a step gets
plan          one step while it is being put together
forks         the choices of one prompt, which share its pages
speculation   how many tokens to guess for whom
drafters      the guessing itself
"""
