"""Coordination of a group of nodes that serve one model.

The engine does the distributed computation itself; this package only synchronizes the ranks'
lifecycles. Each follower keeps an authenticated connection to the leader (rank 0), which sends it
the engine config. If any rank fails, all exit; if any is terminated, all drain. All ranks run the
same version, so the message format may change between versions.
"""
