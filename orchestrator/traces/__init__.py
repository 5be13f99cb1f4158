"""Reads other tools' traces into the graphs of `fabriclab/model/trace.py`. docs/traces.md has the rules.

loading        the way in: tells the formats apart, and makes the job
finding        the files that a prefix, a folder or one rank's file stands for
reading        what every reader shares: the user's parameters, and the remarks that it leaves
groups         ranks as a grid, and the groups along its axes
text_file      the header and the layers of SimAI's and ASTRA-sim's text
text_groups    the groups that those layers' collectives run on
text_pipeline  the sends and the bubble that SimAI's header stands for
text_passes    the order in which each policy runs those layers
chakra_file    the protobuf messages of one rank
chakra_nodes   those as operations
chakra_groups  the members of process groups
chakra_ranks   the ranks together
soundness      refuses graphs that do not match, or could never end
stored         the form in which a run folder keeps a trace
"""
