"""Runs a site's command on several pods, so that it starts and ends on all of them together.

The first pod is an ordinary site. Each other pod has no certificate and no session. It dials the first,
and runs the command for as long as that connection lasts. Ranks, their rendezvous and all their traffic
are left to torch.distributed. The other pods' side is `collaborator/other_pod.py`.

A new connection serves each start of the command. So no pod can be left over from an earlier start, and
the first pod learns of a failure even if that comes before the ranks have found each other.
"""
